"""Speed and memory benchmarks of xprops against PEFT, adapters and transformers. See docs/performance.md."""
