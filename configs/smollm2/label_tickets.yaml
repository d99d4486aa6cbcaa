# Label each row of a spreadsheet, and save the labels beside its columns.
# yaml-language-server: $schema=../config.schema.json
pretrained_model_dir: HuggingFaceTB/SmolLM2-135M-Instruct
predict_data: configs/smollm2/tickets.csv  # or an .xlsx file
save_file: labelled.csv  # or labelled.xlsx
prompt_template: |
  {{ subject }}: {{ body }}
  What is the topic of this ticket? Answer in JSON.
generation_config:
  json_schema:
    type: object
    properties:
      topic: {enum: [billing, shipping]}
    required: [topic]
    additionalProperties: false
