# yaml-language-server: $schema=../plans/plan.schema.json
# From the paper's recipe to the plan `translation`, one aid at a time.
vars:
  ted: null
  pairs: 4000 # null takes all; a training then needs over three hours of a core.

matrix:
  added:
    optimizer: {tokens: null, shared: false, tied: false, dropout: 0.1, bpe_dropout: 0, best_by: loss}
    token-batches: {tokens: 1200, shared: false, tied: false, dropout: 0.1, bpe_dropout: 0, best_by: loss}
    one-vocabulary: {tokens: 1200, shared: true, tied: all, dropout: 0.1, bpe_dropout: 0, best_by: loss}
    dropout: {tokens: 1200, shared: true, tied: all, dropout: 0.15, bpe_dropout: 0, best_by: loss}
    bpe-dropout: {tokens: 1200, shared: true, tied: all, dropout: 0.15, bpe_dropout: 0.05, best_by: bleu}
  checkpoint: [last, best, average]

steps:
  corpus:
    task: mt.corpus
    params: {source: ted, pair: pt-en, path: $ted, max_pairs: $pairs, max_length: 128, shared_vocabulary: $added.shared}
  translator:
    task: mt.train
    params:
      corpus: $corpus
      model: {heads: 4, dropout: $added.dropout, pre_norm: true, tied: $added.tied}
      epochs: 24
      batch_tokens: $added.tokens
      learning_rate: 2.5e-3
      schedule: cosine
      clip: 1
      optimizer: adamw
      weight_decay: 0.05
      weight_decay_on: matrices
      label_smoothing: 0.1
      bpe_dropout: $added.bpe_dropout
      best_by: $added.best_by
      keep: {epochs: [20, 21, 22, 23]}
    resources: {cpus: 1}
  paper_corpus:
    task: mt.corpus
    params: {source: ted, pair: pt-en, path: $ted, max_pairs: $pairs, max_length: 128}
  paper:
    task: mt.train
    params: {corpus: $paper_corpus, epochs: 24, best_by: loss, keep: {epochs: [20, 21, 22, 23]}}
    resources: {cpus: 1}

  ours:
    task: mt.evaluate
    params: {model: $translator, checkpoint: $checkpoint, metrics: [bleu, chrf]}
  theirs:
    task: mt.evaluate
    params: {model: $paper, checkpoint: $checkpoint, metrics: [bleu, chrf]}
  report:
    task: mt.report
    gather: all
    params:
      evaluations: {paper: $theirs, aided: $ours}
      columns: checkpoint
      contrasts:
        - {of: label, levels: [aided, paper], where: {checkpoint: last}}
        - {of: added, levels: [token-batches, optimizer], where: {checkpoint: last}}
        - {of: added, levels: [one-vocabulary, token-batches], where: {checkpoint: last}}
        - {of: added, levels: [dropout, one-vocabulary], where: {checkpoint: last}}
        - {of: added, levels: [bpe-dropout, dropout], where: {checkpoint: last}}
        - {of: checkpoint, levels: [average, last]}
        - {of: checkpoint, levels: [last, best]}
      title: What each aid for a small corpus gains
