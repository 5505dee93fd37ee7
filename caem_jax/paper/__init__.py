"""CAEM (Jiang et al., ACM MM 2024) in the paper's order. It needs no config, file or trainer.

tca.py          section 3.2, Temporal Counterfactual Augmentation, and the pooling of features into clips
transformer.py  section 3.3 and equation 1, the vision-language transformer, which is built from layers.py
event_map.py    equation 2, the 2D map of candidate events
heads.py        the matcher's heads: f_s, f_r, f_v and f_q
caf.py          section 3.4 and equation 8, the Counterfact-Adaptive Framework, and the module `CAEM`
losses.py       equations 3 to 7 and 9, and the training objective of the supplement's algorithm 1
nms.py          the ranking of candidates
"""
