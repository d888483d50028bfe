// Binding: quant.
