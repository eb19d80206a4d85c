# yaml-language-server: $schema=../plans/plan.schema.json
# GPT-2's garden-path effects. It needs the sentences of the SAP benchmark (Huang et al.), which are
# Surprisals/data/items_ClassicGP.pivot.csv in github.com/caplabnyu/sapbenchmark:
#   orchestrator run examples/garden-paths.yaml --set sentences=garden-paths.csv
vars:
  sentences: garden-paths.csv
steps:
  surprisal:
    task: surprisal.score
    params: {model: openai-community/gpt2, texts: $sentences, critical: disambPosition_0idx}
  report:
    task: report
    params:
      results: $surprisal
      table: critical
      values: surprisal
      title: Garden paths
      contrasts:
        - {of: condition, levels: [NPS_AMB, NPS_UAMB]}
        - {of: condition, levels: [NPZ_AMB, NPZ_UAMB]}
        - {of: condition, levels: [MVRR_AMB, MVRR_UAMB]}
      figures:
        - {table: contrasts, x: contrast, kind: bar}
