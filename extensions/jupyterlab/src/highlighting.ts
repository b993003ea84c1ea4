/** Gives a code cell's editor the CUDA language for as long as the cell is CUDA. */

import { Compartment, EditorState, type Extension, Prec } from '@codemirror/state';
import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { EditorExtensionRegistry, IEditorExtensionRegistry } from '@jupyterlab/codemirror';

import { isCudaCell } from './cells';
import { cuda } from './cuda';

const AS_CUDA = Prec.highest(cuda.extension); // an editor follows the first of its languages
const AS_IT_IS: Extension = [];

const languageOf = (source: string): Extension => (isCudaCell(source) ? AS_CUDA : AS_IT_IS);

function followEdits(source: string): Extension {
  const language = new Compartment();
  return [
    language.of(languageOf(source)),
    EditorState.transactionExtender.of(({ docChanged, newDoc, startState }) => {
      const wanted = docChanged && languageOf(newDoc.toString());
      return wanted && wanted !== language.get(startState) ? { effects: language.reconfigure(wanted) } : null;
    })
  ];
}

export const highlighting: JupyterFrontEndPlugin<void> = {
  id: 'kernellab-jupyterlab:highlighting',
  description: 'Highlights CUDA in %%kernel cells.',
  autoStart: true,
  requires: [IEditorExtensionRegistry],
  activate: (_, registry: IEditorExtensionRegistry) => {
    registry.addExtension({
      name: 'kernellab-cuda',
      factory: ({ model: { sharedModel } }) =>
        'cell_type' in sharedModel && sharedModel.cell_type === 'code'
          ? EditorExtensionRegistry.createImmutableExtension(followEdits(sharedModel.getSource()))
          : null
    });
  }
};
