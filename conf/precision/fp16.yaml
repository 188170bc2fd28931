compute: fp16
