# yaml-language-server: $schema=plan.schema.json
# The five models that Armeni, Honey and Linzen (2022) train on WikiText-103, at their published settings, beside
# pretrained GPT-2. It needs GPUs; verbatim-wikitext2 is its twin for a laptop.
name: verbatim-wikitext103

vars:
  wikitext: null # A folder with WikiText-103's files; null downloads them.
  arbitrary: arbitrary # For the paper's nouns: paper-arbitrary and paper-semantic.
  semantic: semantic
  precision: float32

matrix:
  depth:
    1: {layers: 1, heads: 3, rate: 7e-5, betas: [0.6, 0.05]}
    3: {layers: 3, heads: 3, rate: 7e-5, betas: [0.6, 0.05]}
    6: {layers: 6, heads: 6, rate: 7e-5, betas: [0.6, 0.05]}
    12: {layers: 12, heads: 12, rate: 6e-5, betas: [0.6, 0.1]}

steps:
  subwords:
    task: lm.corpus
    params: {source: wikitext-103, path: $wikitext, tokenizer: {kind: bpe, size: 28439}, max_tokens: 40000000}
  words:
    task: lm.corpus
    params: {source: wikitext-103, path: $wikitext, tokenizer: word}
  transformer:
    task: lm.train
    params:
      corpus: $subwords
      model: {kind: gpt2, layers: $depth.layers, heads: $depth.heads, width: 768, context: 1024}
      epochs: 10
      batch_size: 12
      learning_rate: $depth.rate
      betas: $depth.betas
      validate_every: 500
      patience: 5
      precision: $precision
  lstm:
    task: lm.train
    params:
      corpus: $words
      model: {kind: awd-lstm} # Its defaults are the published sizes and dropouts.
      epochs: 50
      batch_size: 128
      learning_rate: 1e-3
      schedule: {kind: steps, epochs: [25, 35], factor: 0.1}
      weight_decay: 1.2e-6
      clip: 0.25
      precision: $precision

  stimuli:
    task: vignettes.build
    params:
      nouns: {arbitrary: $arbitrary, semantic: $semantic}
      designs:
        - {set_sizes: [3, 5, 7, 10], lengths: [4, 26]}
        - {lengths: [4, 26, 47, 99, 194, 435]}
        - {lengths: [435], fillers: [intact, scrambled, incongruent]}
        - {frames: [plain, name, comma, shuffled-preface, shuffled-prompt]}
  transformer_recall:
    task: vignettes.score
    params: {model: $transformer, vignettes: $stimuli}
  lstm_recall:
    task: vignettes.score
    params: {model: $lstm, vignettes: $stimuli}
  gpt2_recall:
    task: vignettes.score
    params: {model: openai-community/gpt2, vignettes: $stimuli}
  transformer_perplexity:
    task: lm.perplexity
    params: {model: $transformer, stride: 256}
  lstm_perplexity:
    task: lm.perplexity
    params: {model: $lstm}
  gpt2_perplexity:
    task: lm.perplexity
    params: {model: openai-community/gpt2, corpus: $words, stride: 256}

  report:
    task: vignettes.report
    gather: all
    params:
      title: Verbatim memory in models trained on WikiText-103
      note: >-
        Published figures are from Armeni, Honey and Linzen (CoNLL 2022); those of 1, 3 and 6 layers and of the LSTM
        were read by eye from the authors' plots. Their test perplexities per token are 95.1, 60.1, 51.5 and 40.6 for
        1, 3, 6 and 12 layers, and 41.8 for the LSTM. Our tokenizer is fitted on the training split alone.
      scores: {transformer: $transformer_recall, lstm: $lstm_recall, gpt2: $gpt2_recall}
      perplexities: {transformer: $transformer_perplexity, lstm: $lstm_perplexity, gpt2: $gpt2_perplexity}
      figures:
        - {x: depth, panel: nouns, where: {label: transformer}}
        - {x: position, panel: nouns, where: {label: transformer, depth: 12, set_size: 10, length: 26}, title: Along the lists with 12 layers}
        - {x: position, panel: nouns, where: {label: lstm, length: 4, set_size: 10}, title: Along the lists in the LSTM}
        - {x: set_size, panel: [length, nouns], where: {label: lstm}, title: The LSTM by set size}
        - {x: length, panel: nouns, where: {label: lstm}, title: The LSTM by length}
        - {x: set_size, panel: [label, depth], where: {nouns: arbitrary, length: 26}}
        - {x: length, panel: [label, depth], where: {nouns: arbitrary}}
        - {x: filler, panel: [label, depth], where: {nouns: arbitrary}}
        - {x: frame, panel: [label, depth], where: {nouns: arbitrary}}
      published:
        - where: &centre {label: gpt2, nouns: arbitrary, set_size: 10, length: 26, filler: intact, frame: plain}
          value: {repeat: 2, permute: 58, novel: 96}
        - {where: {<<: *centre, label: transformer, depth: 1}, value: {repeat: 94, permute: 94, novel: 98}}
        - {where: {<<: *centre, label: transformer, depth: 3}, value: {repeat: 90, permute: 90, novel: 95}}
        - {where: {<<: *centre, label: transformer, depth: 6}, value: {repeat: 81, permute: 86, novel: 100}}
        - {where: {<<: *centre, label: transformer, depth: 12}, value: {repeat: 88, permute: 92, novel: 99}}
        - {where: {<<: *centre, label: lstm, length: 4}, value: {repeat: 97, permute: 96, novel: 99}}
