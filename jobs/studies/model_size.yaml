# Reachability against model size and precision. It wants a GPU.
#   reach pairs wikitext --model openai-community/gpt2 --states 5000 --out next_token.parquet
pairs: next_token.parquet
models:
  - openai-community/gpt2
  - openai-community/gpt2-medium
  - openai-community/gpt2-large
  - openai-community/gpt2-xl
precision: [fp16, int8]
