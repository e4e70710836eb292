"""The default method. Its stages run in this order, and `consensus.py` ties them together.

1. `validation_sample.py` picks the unlabelled images on which models are compared.
2. `statistics.py` moves the norm statistics towards the target's, as far as that helps.
3. `teacher.py` labels images by fusing that model's detections on two views, and those of any
   outside teachers from `sfod/methods/teachers`.
4. `draws.py` decides which images the student trains on, and how often.

`agreement.py` holds the label-free metrics, and `sfod/methods/guard.py` decides what is shipped.
"""
