# One of the four tables of Bhargava et al. (arXiv 2310.04444), in its own precision and framing.
# Save the table for this model, from results/wiki_reachability/ of github.com/amanb2000/Magic_Words,
# as gpt2.csv beside this file. `python -m benchmarks.published TABLE RESULTS` compares the two.
# Any GPU will do, such as a T4.
pairs: gpt2.csv
models: openai-community/gpt2
precision: fp16
special_tokens: true  # The paper's prompts may hold any token.
