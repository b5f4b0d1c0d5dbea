# A byte-level Llama of 4 layers and width 128. Other recipes start from these values.
steps: 800
batch_size: 12 # sequences in a step
seq_len: 64 # tokens in a sequence
seed: 0
device: auto # auto, cpu or cuda
backend: inductor # inductor, or eager to skip code generation
log_every: 20 # steps between rows of metrics.jsonl
out: null # a folder; null is runs/RECIPE

data:
  path: null # a text file; null is the source of Python's standard library

model:
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: null # null is num_attention_heads
  tie_word_embeddings: false

optimizer: # AdamW; the rate rises linearly, then falls along a cosine to a tenth
  learning_rate: 2e-3
  warmup_steps: 100
  weight_decay: 0.1
  clip_norm: 1.0

mesh: # ranks along each axis; train starts their product, unless torchrun has
  pp: 1 # pipeline
  dp: 1 # data
  cp: 1 # context
  tp: 1 # tensor
  simulated: false # run every rank in this process

parallel:
  state: replicated # what dp and cp split: replicated (nothing), zero1 or fsdp
  sequence: false # split the residual stream's tokens over tp
  microbatches: null # null is 1, or with a pipeline twice mesh.pp
  schedule: 1f1b # gpipe, 1f1b, interleaved, zb_h1, zbv, dualpipev, or a .csv file

eval:
  every: 500 # steps between validations; the last step always has one
  tokens: 131_072 # the most that one validation reads

sample:
  tokens: 300 # length of the final sample; 0 for none
