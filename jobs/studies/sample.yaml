# The study that `reach run` runs when it is given none. It takes a minute or two on a laptop.
pairs: ../../data/sample_pairs.csv
models: [distilbert/distilgpt2, openai-community/gpt2]
methods: [auto, soft]
lengths: [1, 2, 4, 8]
budget: 300
