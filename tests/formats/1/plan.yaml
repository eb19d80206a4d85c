# Toy data. The workspace beside this file holds these steps' results, but for the last two, which are unfinished.
name: format-1
include: [squares.py]
matrix:
  kind:
    gpt2: {kind: gpt2, layers: 1, heads: 2, width: 8, context: 64}
    lstm: {kind: awd-lstm, layers: 1, embedding: 4, width: 4, context: 20, splits: [20]}
steps:
  text: {task: lm.corpus, params: {train: text.txt, valid: text.txt, test: text.txt, tokenizer: word}}
  lm: {task: lm.train, params: {corpus: $text, model: $kind, epochs: 2, batch_size: 2}, resources: {cpus: 1}}
  perplexity: {task: lm.perplexity, params: {model: $lm}}
  stimuli: {task: vignettes.build, params: {nouns: [[cat, dog], [tea, cake]], set_sizes: 2, lengths: 4}}
  recall: {task: vignettes.score, params: {model: $lm, vignettes: $stimuli}}
  report: {task: vignettes.report, params: {scores: $recall, figures: []}, gather: all}
  pairs: {task: mt.corpus, params: {source: generated, max_pairs: 8, vocabulary: 260, max_length: 80}}
  translator:
    task: mt.train
    params:
      corpus: $pairs
      model: {layers: 1, heads: 2, width: 4, feed_forward: 4}
      memory: {size: 2, schedule: {after: 1}}
      max_steps: 1
  translations: {task: mt.evaluate, params: {model: $translator}}
  squares: {task: my.squares, resources: {workers: 1}}
  longer: {task: lm.train, params: {corpus: $text, model: {layers: 1, heads: 2, width: 8, context: 8}, epochs: 20, batch_size: 1}}
