format: 1
names: {4: "=nut"}
merge:
  - [4, 5]
split: {0: 2}
reject: [2]
drop:
  - {cluster: 1, image: "12", box: [29.68, 143.4, 101.59, 221.02]}
