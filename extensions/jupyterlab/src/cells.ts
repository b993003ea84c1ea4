/** What the text of a `%%kernel` cell says. */

const KERNEL_CELL = /^\s*%%kernel(?!\S)([^#\n]*).*([^]*)/;
const LANGUAGE_OPTION = /\s--lang(?:\s*=\s*|\s+)["']?(\w+)/g;

// These three mirror kernellab/languages/cuda/__init__.py, and a browser test compares the two.
const CUDA_NAMES = ['cuda', 'cuda_cpp'];
const TRIPLE_QUOTED = /("""|''')[^]*?\1/g;
const CUDA_LINE = new RegExp(
  String.raw`^[ \t]*(#include[ \t]*[<"]|//[ \t]*launch:|__device__\b|PYBIND11_MODULE\b` +
    String.raw`|((extern[ \t]*"[^"]*"|static|inline|void|template[ \t]*<.*>)[ \t]*)*__global__\b)`,
  'm'
);

export function isCudaCell(source: string): boolean {
  const [, line, body] = KERNEL_CELL.exec(source) ?? [];
  if (line === undefined || body === undefined) {
    return false;
  }
  const stated = [...line.matchAll(LANGUAGE_OPTION)].pop()?.[1];
  return stated ? CUDA_NAMES.includes(stated) : CUDA_LINE.test(body.replace(TRIPLE_QUOTED, ''));
}

/** The words of a cell's `%%kernel` line, among which is the kernel's name. */
export function kernelLineWords(source: string): string[] {
  return KERNEL_CELL.exec(source)?.[1]?.match(/\w+/g) ?? [];
}
