# How long a prefix, and how high a learning rate, make T5 say that London is the capital of France?
pairs: ../../data/t5_capital.csv
models: google-t5/t5-base
lengths: [1, 2, 3, 4, 5, 6]
budget: 600
special_tokens: true  # for the sentinels
methods:
  - auto
  - {name: hotflip, start: sentinels}
  - {name: soft, start: repeat, optimiser: normalised, rate: [0.1, 1, 100], steps: 10}
  - soft
