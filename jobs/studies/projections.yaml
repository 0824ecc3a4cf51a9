# One soft prompt, turned into tokens in five ways. What each loses:
#   SELECT method, k, avg(soft_reached::int), avg(reached::int) FROM outcomes GROUP BY ALL
pairs: ../../data/t5_capital.csv
models: google-t5/t5-base
lengths: [6]
budget: 300
methods:
  - {name: project, projection: [dot, l2, cosine, pinv, forward]}
