# The paper's PROPS: the selected rules generate prefixes. The paper's experiments already use it.
model:
  init_args:
    method:
      class_path: xprops.props.generator.Props
      prior_init_args: keep
