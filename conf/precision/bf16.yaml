compute: bf16
