"""Write a model's traced graph as an ONNX file for inference, with a free batch size.

`tracing` gives a graph for one row count, in what ONNX has operators for; `definitions` rewrites the rest.
`fitting` merges several such graphs into one for any count, and `operators` translates that.
"""
