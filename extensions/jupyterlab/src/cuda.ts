/** CUDA as a CodeMirror language: C++ with more words. A tokenizer, unlike a grammar, is not upset by `<<<>>>`. */

import { StreamLanguage, type StringStream } from '@codemirror/language';
import { cpp } from '@codemirror/legacy-modes/mode/clike';

const anyOf = (...patterns: string[]): RegExp => new RegExp(`^(${patterns.join('|')})$`);

const KEYWORDS = anyOf(
  '__(global|device|host|shared|constant|managed|restrict|grid_constant)__',
  '__(forceinline|noinline|launch_bounds|cluster_dims|align)__'
);
const TYPES = anyOf(
  'dim3|u?(char|short|int|long|longlong)[1-4]|(float|double)[1-4]',
  '(__)?half2?|(__)?nv_bfloat162?|__nv_fp8\\w+|cuda\\w+_t'
);
const VARIABLES = anyOf('threadIdx|blockIdx|blockDim|gridDim|warpSize');
const FUNCTIONS = anyOf(
  '__[a-z]\\w*[a-z\\d]', // the intrinsics: __syncthreads, __shfl_down_sync, __half2float
  'atomic(Add|Sub|Exch|Min|Max|Inc|Dec|CAS|And|Or|Xor)(_block|_system)?|cuda[A-Z]\\w+'
);

function styleOfWord(word: string): string | null {
  if (KEYWORDS.test(word) || TYPES.test(word)) {
    return 'keyword';
  }
  if (VARIABLES.test(word)) {
    return 'variableName.special';
  }
  return FUNCTIONS.test(word) ? 'variableName.standard' : null;
}

function token(stream: StringStream, state: unknown): string | null {
  if (stream.match(/^%%kernel\b.*/) || stream.match(/^\/\/[ \t]*launch[ \t]*:.*/i)) {
    return 'meta';
  }
  const style = cpp.token(stream, state);
  // To C++, whatever begins with two underscores is a builtin.
  if (style === 'variable' || style === 'def' || style === 'builtin') {
    return styleOfWord(stream.current()) ?? style;
  }
  return style === 'type' ? 'keyword' : style; // Jupyter's themes have no colour for types
}

export const cuda = StreamLanguage.define({ ...cpp, name: 'cuda', token });
