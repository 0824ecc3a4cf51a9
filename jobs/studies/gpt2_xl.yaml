# What does int8 change? Any GPU with 16 GB will do, such as a T4. It has not been run.
#   reach pairs wikitext --model openai-community/gpt2 --states 5000 --out next_token.parquet
pairs: next_token.parquet
models: openai-community/gpt2-xl
precision: [fp16, int8]
