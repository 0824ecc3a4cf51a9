# Steers the first word of an instruct model's reply, with a prompt that a person could type.
pairs: ../../data/chat_pairs.csv
models: HuggingFaceTB/SmolLM2-135M-Instruct
chat: true
position: after
ascii: true
typed_only: true
lengths: [2, 6]
budget: 150
