# yaml-language-server: $schema=plan.schema.json
# Train a small language model on your text at the best of three rates, and test its perplexity and its recall.
name: own-text

vars:
  text: text.txt
  epochs: 4

matrix:
  rate: $logspace(3e-4, 3e-3, 3)

steps:
  corpus:
    task: lm.corpus
    params: {train: $text, valid: 0.05, test: 0.05, tokenizer: {size: 2048}}
  trial:
    task: lm.train
    params:
      corpus: $corpus
      model: {layers: 2, heads: 4, width: 128, context: 128}
      learning_rate: $rate
      epochs: 1
    resources: {cpus: 1}
  best:
    task: select
    gather: all
    partial: true
    params: {among: $trial, min: valid_loss}
  model:
    task: lm.train
    params: {continue_from: $best, epochs: $epochs}
  perplexity:
    task: lm.perplexity
    params: {model: $model}
  stimuli:
    task: vignettes.build
    params: {set_sizes: 3, lengths: 4, rotations: 2}
  recall:
    task: vignettes.score
    params: {model: $model, vignettes: $stimuli}
  report:
    task: vignettes.report
    params: {scores: $recall, perplexities: $perplexity}
