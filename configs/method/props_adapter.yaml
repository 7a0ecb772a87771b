# PROPS-ADAPTER: the selected rules gate the units of parallel adapters in every layer.
# Ablation: set model.method.k to model.method.rules, which switches all rules on.
model:
  init_args:
    method:
      class_path: xprops.props.rule_adapters.PropsAdapter
      prior_init_args: keep
      init_args:
        layers: null
