format: 2
move:
  - {cluster: 1, image: "12", box: [30, 143, 102, 221], to: 4}
min_score:
  7: 0.5
