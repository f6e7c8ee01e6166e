"""The convolution and the scan of a recurrent layer, over a prefix tree. Gated delta nets and Mamba-2 share them."""
