# The third study of Bhargava et al. (arXiv 2310.04444): targets from the likeliest to the least.
#   reach pairs wikitext --model openai-community/gpt2 --states 25 --targets ranks:25 --ids \
#     --out spread_ranks.parquet
pairs: spread_ranks.parquet
models: openai-community/gpt2
