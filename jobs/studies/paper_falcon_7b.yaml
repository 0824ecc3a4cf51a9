# One of the four tables of Bhargava et al. (arXiv 2310.04444), in its own precision and framing.
# Save the table for this model, from results/wiki_reachability/ of github.com/amanb2000/Magic_Words,
# as falcon-7b.csv beside this file. `python -m benchmarks.published TABLE RESULTS` compares the two.
# Its weights take 14 GB, so it needs a GPU with bf16 and 24 GB, such as an A10G. It has not been run.
pairs: falcon-7b.csv
models: tiiuae/falcon-7b
precision: bf16
special_tokens: true  # The paper's prompts may hold any token.
