from .trainable import unique_name as unique_name
