# SHA-256 of each published split as compact JSON, [[question, answer], ...], so that JSONL and parquet agree.
# Source: github.com/openai/grade-school-math at 3101c7d.
gsm8k:
  train:
    rows: 7473
    sha256: 126e6307f9a2cc465b079a81e854c812a599065e600989c5e74e662496cd5cda
  test:
    rows: 1319
    sha256: b7785caf6596287b47b3a7a1c4ac7b11c5d481ea6aacd28ff546695559664380
# Source: github.com/arkilpatel/SVAMP at 689d7cc. A question is its Body and its Question, joined by a space.
svamp:
  test:
    rows: 1000
    sha256: 966c6ab9d22ce5c9d7020af32ad8303fcbd3db2b9d16e45d61f38f1b193b1e88
# Source: mbpp/mbpp.jsonl in github.com/google-research/google-research at f82046b, as [text, set-up, tests, code].
mbpp:
  all:
    rows: 974
    sha256: b910a5b6d21bd70d18208e4f927656974460abc4dac2b3a554bdcc4a8f9ed365
# Source: huggingface.co/datasets/HuggingFaceH4/MATH-500 at 6e4ed1a, as [problem, answer, solution].
math500:
  test:
    rows: 500
    sha256: 96e6a03a47bd4388d85a2bb7f1e77853d78d6d8ee9cb8fb95eff0aeddd6ff107
