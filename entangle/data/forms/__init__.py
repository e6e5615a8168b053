"""Turns new, unlabeled records into inputs, in the way that a model's training data was."""

from entangle.data.forms.array import ArrayForm
from entangle.data.forms.image import ImageForm
from entangle.data.forms.table import TableForm
from entangle.data.forms.text import TextForm

AnyForm = TableForm | ArrayForm | ImageForm | TextForm
