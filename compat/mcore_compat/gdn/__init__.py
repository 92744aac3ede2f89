"""mcore's Gated DeltaNet (GDN) layers, from 0.16 on."""
