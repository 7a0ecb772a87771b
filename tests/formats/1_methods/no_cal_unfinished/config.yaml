seed_everything: 0
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks:
  - class_path: callbacks.samples.SampleGenerations
    init_args:
      topics:
      - the weather
      max_words: 20
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 6
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 3
  check_val_every_n_epoch: 1
  num_sanity_val_steps: 0
  log_every_n_steps: 10
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: no_cal_unfinished
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_modules.XPromptModule
  init_args:
    templates:
      train:
      - 'The style of {word} is clear in the following text[ with keyword {keyword}]:'
      - 'The style of {word} can be identified in the following text[ mentioning keyword
        {keyword}]:'
      - 'An example text[ with keyword {keyword}] in the style of {word} is presented
        below:'
      validation: 'We can easily identify the style of {word} in the following text
        with keyword {keyword}:'
      test: 'The following text about {keyword} is in the style of {word}:'
      no_prompt: '[The keyword of the following text is {keyword}:]'
      rewrite: '"{text}" Above text can be rewritten into the style of {word}:'
      instruct: 'The style of {word} is clear in the following text {instruction}:'
    word_length: 1
    start_word: John
    template_augmentation: false
    content_augmentation: false
    keyword_share: 0.75
    shots: 0
    chat: false
    keep_words: true
    attribution_candidates: 8
    decoding:
      max_tokens: 5
      beams: 1
      top_p: 0.9
      temperature: 1.0
      length_penalty: 1.0
      no_repeat_ngram: 0
    backbone:
      name: gpt2
      revision: null
      dtype: float32
      quantization: null
      activation_checkpointing: false
      trust_remote_code: false
    lr: null
    warmup: 0.1
    weight_decay: 0.0
    optimizer: adamw
    start_from: null
data:
  class_path: datamodules.style.StyleDataModule
  init_args:
    path: voices.csv
    authors: null
    top_authors: null
    min_texts: 3
    format: auto
    text_column: null
    author_column: null
    header: null
    encoding: null
    keep_links: false
    validation_share: 0.05
    test_share: 0.12
    keywords:
      candidates: 3
      max_tokens: 12
      extraction: 'The night train to Lisbon was late again, so we slept in the station.

        Top keywords of the above text are: night train, Lisbon, station


        Honestly, nothing beats fresh bread and a good crossword on Sunday!

        Top keywords of the above text are: bread, crossword, Sunday


        The committee will vote on the farm budget before the harvest.

        Top keywords of the above text are: committee, farm budget, harvest


        {text}

        Top keywords of the above text are:'
      ranking: 'Write with keyword {keyword}:'
    keyword_file: keywords.jsonl
    ood: true
    min_ood: 1
    max_characters: 500
    batch_tokens: 60
    eval_batch_tokens: 8192
    split_seed: 0
    max_train: 1000
    max_validation: 100
    max_test: 100
ckpt_path: null
checkpoint_minutes: 10.0
