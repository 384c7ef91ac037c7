_target_: llama.build
heads: ${model.heads}
