"""Chat templates for the conversation formats that LLaVA's and InternVL's authors keep in their code."""

import json

# A message's parts go on lines of their own, which gives the authors' `<image>\nquestion`.
_START = r"""
{%- macro said(message) -%}
  {%- if message['content'] is string -%}{{ message['content'] }}{%- else -%}
    {%- for part in message['content'] -%}
      {{- '' if loop.first else '\n' }}{{ part['text'] if part['type'] == 'text' else markers[part['type']] -}}
    {%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- set turns = messages[1:] if messages[0]['role'] == 'system' else messages -%}
{%- set system = said(messages[0]) if messages[0]['role'] == 'system' else usual_system -%}
{%- if turns | rejectattr('role', 'in', ['user', 'assistant']) | list -%}
  {{- raise_exception('After any system message, this model takes only those of the user and the assistant.') -}}
{%- endif -%}
"""

VICUNA = r"""
{{- system + ' ' -}}
{%- for message in turns -%}
  {{- 'USER: ' + said(message) + ' ' if message['role'] == 'user' else 'ASSISTANT: ' + said(message) + '</s>' -}}
{%- endfor -%}
{{- 'ASSISTANT:' if add_generation_prompt else '' -}}
"""

INSTRUCTIONS = r"""
{%- for message in turns -%}
  {%- if message['role'] == 'user' -%}
    {{- '' if loop.first else separator }}{{ '[INST] ' -}}
    {{- '<<SYS>>\n' + system + '\n<</SYS>>\n\n' if loop.first and system else '' -}}
    {{- said(message) + ' [/INST]' -}}
  {%- else -%}
    {{- ' ' + said(message) + ' </s>' -}}
  {%- endif -%}
{%- endfor -%}
"""
"""Llama 2's and Mistral's. The separator starts each later turn of the user."""

CHATML = r"""
{{- '<|im_start|>system\n' + system + separator -}}
{%- for message in turns -%}
  {{- '<|im_start|>' + message['role'] + '\n' + said(message) + separator -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}
"""
"""The separator ends each turn."""


def chat_template(style: str, system: str, separator: str = "", **markers: str) -> str:
    """`system` serves where the messages bring none. `markers` are the texts for an `image`, and for any `video`."""
    values = {"usual_system": system, "separator": separator, "markers": markers}
    lines = [f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}" for name, value in values.items()]
    return "\n".join(lines) + _START + style.strip()
