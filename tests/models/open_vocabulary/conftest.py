from support.open_vocabulary import (  # noqa: F401
    annotated_images,
    isolate_vocabulary_cache,
    tiny_grounding_dino,
    tiny_owl_vit,
    tiny_owlv2,
)
