import { highlighting } from './highlighting';
import { report } from './report';
import { starters } from './starters';
import { tutorials } from './tutorials';

export default [highlighting, report, starters, tutorials];
