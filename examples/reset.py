"""A rewind of your own: entangle run --config=examples/reset.py --workdir=runs/reset"""

import entangle


def halfway_and_free(given):
    params = entangle.rewind(given.params, given.init_params, given.mask, distance=0.5)
    return params, False  # Nothing is frozen, so the rewound weights train on.


def get_config():
    config = entangle.default_config()
    config.arms.mine = entangle.arm("rewind", reset=halfway_and_free, role="candidate")
    return config
