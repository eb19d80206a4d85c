# yaml-language-server: $schema=plan.schema.json
# Train a translator on your sentence pairs, with and without working memory.
name: own-pairs

vars:
  pairs: pairs.tsv # Two columns. For two aligned files: {source: train.pt, target: train.en}
  epochs: 20

matrix:
  decoder:
    plain: null
    memory: {size: 5, schedule: {after: 1, every: 2}}

steps:
  corpus:
    task: mt.corpus
    params: {train: $pairs, valid: 0.05}
  translator:
    task: mt.train
    params: {corpus: $corpus, memory: $decoder, epochs: $epochs}
    resources: {cpus: 1}
  translations:
    task: mt.evaluate
    params: {model: $translator}
  report:
    task: mt.report
    gather: all
    params: {evaluations: $translations, baseline: {decoder: plain}}
