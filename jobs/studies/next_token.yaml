# The first study of Bhargava et al. (arXiv 2310.04444): the target is the text's true next token.
#   reach pairs wikitext --model openai-community/gpt2 --states 5000 --out next_token.parquet
pairs: next_token.parquet
models: openai-community/gpt2
