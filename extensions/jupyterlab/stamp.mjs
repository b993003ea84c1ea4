// Records what the bundle was built from. Its own bytes vary from build to build, so they cannot show that it is fresh.

import { createHash } from 'node:crypto';
import { copyFileSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';

const inside = folder =>
  readdirSync(folder)
    .filter(name => !name.startsWith('.'))
    .map(name => `${folder}/${name}`);
const sources = ['package.json', 'package-lock.json', 'tsconfig.json', ...inside('schema'), ...inside('src')].sort();
const hashes = sources.map(path => [path, createHash('sha256').update(readFileSync(path)).digest('hex')]);
writeFileSync('prebuilt/sources.json', JSON.stringify(Object.fromEntries(hashes), null, 2) + '\n');

// The one library whose code is in the bundle. The builder's list of licences misses it.
copyFileSync('node_modules/@codemirror/legacy-modes/LICENSE', 'prebuilt/LICENSE.codemirror-legacy-modes');
