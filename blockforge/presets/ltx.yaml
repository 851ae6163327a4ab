# LTX-Video, and both streams of LTX-2 (also 2.3) and LTX-2.5.

ltx-video-2b:
  layers: 28
  source: https://github.com/Lightricks/LTX-Video/blob/5260738e171955b66c0827f9af7e84d68fd1d919/ltx_video/utils/diffusers_config_mapping.py
  spec: {type: plain, dim: 2048, inner_dim: 8192, activation: gelu_tanh, bias: true}
ltx-video-13b:
  layers: 48
  source: https://github.com/Lightricks/LTX-Video-Trainer/blob/31b12733f51cb16b244d23f6552609f369aed883/src/ltxv_trainer/model_loader.py
  spec: {type: plain, dim: 4096, inner_dim: 16384, activation: gelu_tanh, bias: true}
ltx-2-video:
  layers: 48
  source: https://github.com/deepbeepmeep/Wan2GP/blob/8681e9f777f9f847f74a0bdefd13d5b9a6efe12d/models/ltx2/configs/ltx2_19b_config.json
  spec: {type: plain, dim: 4096, inner_dim: 16384, activation: gelu_tanh, bias: true}
ltx-2-audio:
  layers: 48
  source: https://github.com/deepbeepmeep/Wan2GP/blob/8681e9f777f9f847f74a0bdefd13d5b9a6efe12d/models/ltx2/configs/ltx2_19b_config.json
  spec: {type: plain, dim: 2048, inner_dim: 8192, activation: gelu_tanh, bias: true}
ltx-2.5-video:
  layers: 48
  source: https://github.com/deepbeepmeep/Wan2GP/blob/8681e9f777f9f847f74a0bdefd13d5b9a6efe12d/models/ltx2/configs/ltx2_25_22b_config.json
  spec: {type: plain, dim: 4096, inner_dim: 16384, activation: gelu_tanh, bias: false}
ltx-2.5-audio:
  layers: 48
  source: https://github.com/deepbeepmeep/Wan2GP/blob/8681e9f777f9f847f74a0bdefd13d5b9a6efe12d/models/ltx2/configs/ltx2_25_22b_config.json
  spec: {type: plain, dim: 2048, inner_dim: 8192, activation: gelu_tanh, bias: true}
