# One of the four tables of Bhargava et al. (arXiv 2310.04444), in its own precision and framing.
# Save the table for this model, from results/wiki_reachability/ of github.com/amanb2000/Magic_Words,
# as llama-7b.csv beside this file. `python -m benchmarks.published TABLE RESULTS` compares the two.
# Its weights take 13 GB, so it needs a GPU with 24 GB, such as an A10G. It has not been run.
pairs: llama-7b.csv
models: huggyllama/llama-7b
precision: fp16
special_tokens: true  # The paper's prompts may hold any token.
bos: false
