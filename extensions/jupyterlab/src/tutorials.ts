/** Opens the first tutorial, in a copy that kernellab/notebook/server.py makes. */

import type { JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { URLExt } from '@jupyterlab/coreutils';
import { ILauncher } from '@jupyterlab/launcher';
import { ServerConnection } from '@jupyterlab/services';
import { LabIcon } from '@jupyterlab/ui-components';

import { serverError, showingFailure } from './failures';

const COMMAND = 'kernellab:open-tutorials';

const chipIcon = new LabIcon({
  name: 'kernellab:chip',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <g fill="none" stroke="#1f8ad1" stroke-width="1.5" stroke-linecap="round">
      <rect x="4.5" y="4.5" width="15" height="15" rx="2"/>
      <path d="M8 2v2m4-2v2m4-2v2M8 20v2m4-2v2m4-2v2M2 8h2m-2 4h2m-2 4h2M20 8h2m-2 4h2m-2 4h2"/>
    </g>
    <path fill="#1f8ad1" d="M7.5 7.5h4v4h-4zm5 0h4v4h-4zm-5 5h4v4h-4z"/>
    <path fill="#e69f00" d="M12.5 12.5h4v4h-4z"/>
  </svg>`
});

async function openTutorials(app: JupyterFrontEnd): Promise<void> {
  const server = app.serviceManager.serverSettings;
  const url = URLExt.join(server.baseUrl, 'kernellab', 'tutorials');
  const response = await ServerConnection.makeRequest(url, { method: 'POST' }, server);
  if (response.status === 404 || response.status === 405) {
    throw new Error("kernellab's server extension is not running. If kernellab was just installed, restart Jupyter.");
  }
  if (!response.ok) {
    throw await serverError(response);
  }
  const { path } = (await response.json()) as { path: string };
  await app.commands.execute('docmanager:open', { path });
  if (app.commands.hasCommand('filebrowser:go-to-path')) {
    await app.commands.execute('filebrowser:go-to-path', { path, dontShowBrowser: true });
  }
}

export const tutorials: JupyterFrontEndPlugin<void> = {
  id: 'kernellab-jupyterlab:tutorials',
  description: "Opens kernellab's tutorials.",
  autoStart: true,
  optional: [ILauncher, ICommandPalette],
  activate: (app, launcher: ILauncher | null, palette: ICommandPalette | null) => {
    app.commands.addCommand(COMMAND, {
      label: args => (args.inLauncher ? 'kernellab Tutorials' : 'Open kernellab Tutorials'),
      caption: 'Learn to write, check and time GPU kernels',
      icon: chipIcon,
      execute: () => showingFailure('The tutorials did not open', () => openTutorials(app))
    });
    // Second, after the terminal, as a section takes the icon of its first card.
    launcher?.add({ command: COMMAND, args: { inLauncher: true }, category: 'Other', rank: 0.5 });
    palette?.addItem({ command: COMMAND, category: 'kernellab' });
  }
};
