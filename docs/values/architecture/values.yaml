_target_: values.Model
heads: ${model.heads}
residual: true
