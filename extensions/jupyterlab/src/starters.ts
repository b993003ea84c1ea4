/** Commands that insert the beginning of a kernel. The notebook's kernel writes it, as only that knows the problem. */

import type { JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette, Notification } from '@jupyterlab/apputils';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';

import { kernelLineWords } from './cells';
import { showingFailure } from './failures';

const LANGUAGES = { triton: 'Triton', cuda: 'CUDA' };
const MAGICS = 'KernelLabMagics';
const NOT_LOADED = 'kernellab is not loaded in this notebook. Run %load_ext kernellab, then define a problem.';

type Evaluated =
  | { status: 'ok'; data: { 'application/json': { source: string } } }
  | { status: 'error'; ename: string; evalue: string };

async function requestStarter(panel: NotebookPanel, language: string): Promise<string> {
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel || kernel.status === 'dead') {
    throw new Error('This notebook has no running kernel. Start one, and run the cells that define the problem.');
  }
  // Cells that have not run yet hold names that the kernel does not know of.
  const taken = panel.content.widgets.flatMap(cell => kernelLineWords(cell.model.sharedModel.getSource()));
  const starter = `get_ipython().magics_manager.registry["${MAGICS}"].starter("${language}", ${JSON.stringify(taken)})`;
  const waiting = setTimeout(
    () => Notification.info('The starter comes when the kernel is free.', { autoClose: 4000 }),
    1500
  );
  const request = kernel.requestExecute({
    code: '',
    silent: true,
    stop_on_error: false,
    user_expressions: { starter }
  });
  const { content } = await request.done.finally(() => clearTimeout(waiting));
  if (content.status !== 'ok') {
    throw new Error('The kernel dropped the request, as it does when a cell before it fails. Try again.');
  }
  const answer = content.user_expressions?.starter as Evaluated | undefined;
  if (answer?.status === 'ok') {
    return answer.data['application/json'].source;
  }
  throw new Error(!answer || answer.evalue.includes(MAGICS) ? NOT_LOADED : answer.evalue);
}

/** Below the active cell, or in it if it is an empty code cell. */
async function insertStarter(panel: NotebookPanel, language: string): Promise<void> {
  const notebook = panel.content;
  const anchor = notebook.activeCell;
  const source = await requestStarter(panel, language);
  if (!notebook.model) {
    return; // it was closed meanwhile
  }
  let index = anchor ? notebook.widgets.indexOf(anchor) : -1;
  const cell = notebook.widgets[index]?.model;
  if (cell?.type === 'code' && !cell.sharedModel.getSource().trim()) {
    cell.sharedModel.setSource(source);
  } else {
    index = cell ? index + 1 : notebook.widgets.length;
    notebook.model.sharedModel.insertCell(index, { cell_type: 'code', source, metadata: { trusted: true } });
  }
  notebook.activeCellIndex = index;
  notebook.deselectAll();
  await notebook.scrollToItem(index);
  notebook.mode = 'edit';
}

/** A right click in a cell's editor does not make it the active one. */
function activateClickedCell(app: JupyterFrontEnd, { content: notebook }: NotebookPanel): void {
  const clicked = app.contextMenuHitTest(node => node.classList.contains('jp-Cell'));
  const index = notebook.widgets.findIndex(cell => cell.node === clicked);
  if (index >= 0) {
    notebook.activeCellIndex = index;
  }
}

export const starters: JupyterFrontEndPlugin<void> = {
  id: 'kernellab-jupyterlab:starters',
  description: "Inserts a Triton or CUDA starter for the notebook's problem.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate: (app, notebooks: INotebookTracker, palette: ICommandPalette | null) => {
    for (const [language, title] of Object.entries(LANGUAGES)) {
      const command = `kernellab:insert-${language}-starter`;
      app.commands.addCommand(command, {
        label: `Insert ${title} Starter`,
        caption: `Begin a ${title} kernel for the latest problem`,
        isEnabled: () => notebooks.currentWidget !== null && notebooks.currentWidget === app.shell.currentWidget,
        execute: args => {
          const panel = notebooks.currentWidget;
          if (panel && args.inContextMenu) {
            activateClickedCell(app, panel);
          }
          return panel && showingFailure(`No ${title} starter`, () => insertStarter(panel, language));
        }
      });
      palette?.addItem({ command, category: 'kernellab' });
    }
  }
};
