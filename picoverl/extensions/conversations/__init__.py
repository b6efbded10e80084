"""Conversations that are more than roles and text: other layouts, tool calls, reasoning and media.

`forms` finds the conversation in a row, `messages` brings each message into one plain form, and
`spelling` writes that form as a particular chat template expects it.
"""
