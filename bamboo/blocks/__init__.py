"""The transformer blocks of other papers. docs/blocks.md describes them."""
