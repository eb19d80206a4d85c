# Toy data. Release 0.2.0 ran all of this, and got some of it wrong.
matrix:
  seed: [1]
steps:
  clean: {task: vignettes.build, params: {nouns: clean.txt, set_sizes: 2}}
  numbered: {task: vignettes.build, params: {nouns: numbered.txt, set_sizes: 2}}
  loaded: {task: vignettes.load, params: {path: vignettes.csv}}
  plain: {task: lm.corpus, params: {train: clean.txt, tokenizer: word}}
  table: {task: lm.corpus, params: {train: vignettes.csv, tokenizer: word}}
  lm: {task: lm.train, params: {corpus: $plain, model: {layers: 1, heads: 1, width: 4, context: 2}, epochs: 2}}
  diverged: {task: lm.train, params: {corpus: $plain, model: {layers: 1, heads: 1, width: 4, context: 2}, learning_rate: 30}}
  pairs: {task: mt.corpus, params: {source: generated, max_pairs: 8, vocabulary: 260, max_length: 36}}
  default: {task: mt.train, params: {corpus: $pairs, model: &tiny {layers: 1, heads: 1, width: 4, feed_forward: 4}, epochs: 2, seed: $seed}}
  named: {task: mt.train, params: {corpus: $pairs, model: *tiny, epochs: 3, schedule: {warmup: 4000}}}
  last: {task: mt.evaluate, params: {model: $default, checkpoint: last, split: test}}
  best: {task: mt.evaluate, params: {model: $named, split: test}}
  short: {task: mt.evaluate, params: {model: $named, checkpoint: last}}
