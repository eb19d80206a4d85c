# yaml-language-server: $schema=plan.schema.json
# The twin of verbatim-wikitext103 for two CPU cores: far smaller models, on the fifty times smaller WikiText-2.
name: verbatim-wikitext2

vars:
  wikitext: null # A folder with WikiText-2's files; null downloads them.
  epochs: 1

matrix:
  depth: [1, 3]

steps:
  subwords:
    task: lm.corpus
    params: {source: wikitext-2, path: $wikitext, tokenizer: {kind: bpe, size: 4096}}
  words:
    task: lm.corpus
    params: {source: wikitext-2, path: $wikitext, tokenizer: word}
  transformer:
    task: lm.train
    params:
      corpus: $subwords
      model: {kind: gpt2, layers: $depth, heads: 2, width: 96, context: 160, dropout: 0}
      epochs: $epochs
      batch_size: 8
      learning_rate: 3e-3
      betas: [0.9, 0.98]
      schedule: {kind: cosine, warmup: 100}
    resources: {cpus: 1}
  lstm:
    task: lm.train
    params:
      corpus: $words
      model: {kind: awd-lstm, layers: 2, embedding: 96, width: 192, context: 50, splits: [1000, 5000], weight_drop: 0.1, output_dropout: 0.1}
      epochs: $epochs
      batch_size: 32
      learning_rate: 8e-3
      schedule: {kind: cosine, warmup: 50}
      clip: 0.25
    resources: {cpus: 1}

  stimuli:
    task: vignettes.build
    params:
      # WikiText-2 has every noun of this pool. An item with a noun that the LSTM lacks is left out for all models.
      nouns: arbitrary
      designs:
        - {set_sizes: [3, 5, 7, 10]}
        - {lengths: [4, 26, 47]}
  transformer_recall:
    task: vignettes.score
    params: {model: $transformer, vignettes: $stimuli}
    resources: {cpus: 1}
  lstm_recall:
    task: vignettes.score
    params: {model: $lstm, vignettes: $stimuli}
    resources: {cpus: 1}
  transformer_perplexity:
    task: lm.perplexity
    params: {model: $transformer}
    resources: {cpus: 1}
  lstm_perplexity:
    task: lm.perplexity
    params: {model: $lstm}
    resources: {cpus: 1}

  report:
    task: vignettes.report
    gather: all
    params:
      title: Verbatim memory in small models trained on WikiText-2
      scores: {transformer: $transformer_recall, lstm: $lstm_recall}
      perplexities: {transformer: $transformer_perplexity, lstm: $lstm_perplexity}
      figures:
        - {x: depth, where: {label: transformer}}
        - {x: position, where: {label: lstm, length: 4, set_size: 10}, title: The LSTM's surprisal along the lists}
        - {x: set_size, panel: [label, depth]}
        - {x: length, panel: [label, depth]}
