/** Telling the user why a command failed. */

import { Dialog, showDialog } from '@jupyterlab/apputils';

export async function showingFailure(title: string, action: () => Promise<void>): Promise<void> {
  try {
    await action();
  } catch (error) {
    const body = error instanceof Error ? error.message : String(error);
    void showDialog({ title, body, buttons: [Dialog.okButton()] });
  }
}

/** The server's API explains itself in JSON, and its other handlers in a page. */
export async function serverError(response: Response): Promise<Error> {
  const text = await response.text();
  const message = response.headers.get('Content-Type')?.includes('json')
    ? (JSON.parse(text) as { message?: string }).message
    : new DOMParser().parseFromString(text, 'text/html').querySelector('.traceback')?.textContent;
  return new Error(message?.trim() || `The server answered ${response.status}. Its log may say why.`);
}
