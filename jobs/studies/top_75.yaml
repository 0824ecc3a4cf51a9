# The second study of Bhargava et al. (arXiv 2310.04444): each state's 75 likeliest tokens.
#   reach pairs wikitext --model openai-community/gpt2 --states 25 --targets top:75 --ids \
#     --out top_75.parquet
pairs: top_75.parquet
models: openai-community/gpt2
