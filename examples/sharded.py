import jax
from flax import nnx

import entangle


def contrastive(net, x):  # A record's two views should match each other, and no other record's.
    return -nnx.log_softmax(jax.numpy.dot(net(x[0]), net(x[1]).T, out_sharding=jax.P())).diagonal()


columns = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("model",)), jax.P(None, "model"))
net = jax.device_put(nnx.Linear(8, 64, use_bias=False, rngs=nnx.Rngs(0)), columns)
batches = (tuple(jax.random.normal(jax.random.key(n), (2, 16, 8))) for n in range(10))
scores = entangle.saliency_scores(jax.random.key(0), contrastive, net, batches)
mask = entangle.top_fraction(scores, 0.05)
