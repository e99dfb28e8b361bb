"""ANTsPy's N4 and affine registration with its defaults, on one thread. Prints each head's CPU seconds."""

import json
import os
import sys
import time

os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = "1"

import ants

template, seconds = ants.image_read(sys.argv[1]), []
for path in sys.argv[2:]:
    start = time.process_time()
    ants.registration(template, ants.n4_bias_field_correction(ants.image_read(path)), "Affine")
    seconds.append(time.process_time() - start)
print(json.dumps(seconds))
